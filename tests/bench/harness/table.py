"""Figures as lines of a table."""

LAYOUT = "{:<50}{:>12}{:>12} {:<12}{:>8}{:>13}  {:<15}{}"
HEADING = LAYOUT.format("", "ngnd", "peer", "", "better", "APScheduler", "must", "aim")


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def line(figure):
    def amount(value):
        return "" if value is None else f"{number(value)} {figure.unit:<2}"

    def goal_result(goal):
        if goal is None:
            return ""
        wanted = f"{goal.times:.3g}x" if goal.most is None else f"<= {goal.most:g}"
        return f"{'ok' if figure.meets(goal) else 'MISSED'} {wanted}"

    return LAYOUT.format(
        figure.name,
        amount(figure.ours),
        amount(figure.peer),
        "" if figure.peer is None else figure.against,
        "" if figure.ratio is None else f"{number(figure.ratio)}x",
        amount(figure.apscheduler),
        goal_result(figure.must),
        goal_result(figure.aim),
    ).rstrip()


def breakdown(figure):
    for who, shares in figure.breakdown.items():
        parts = sorted(shares.items(), key=lambda part: -part[1])
        shown = (f"{name} {number(share)}" for name, share in parts if share >= 0.005)
        yield f"    {who}: {', '.join(shown)}"
