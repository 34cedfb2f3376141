import random

import pytest

from ngnd.cli import table


@pytest.mark.parametrize("seed", range(20))
def test_a_style_does_not_change_the_layout(seed, capsys, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(table, "columns", lambda: [None, 40, 70][seed % 3])
    letters = "ab -" if seed % 4 else "ab -é夜\x1b\n"
    rows = [
        ["".join(chance.choices(letters, k=chance.randrange(30))) for _ in range(3)]
        for _ in range(seed % 7)
    ]
    layout = {"right": [seed % 3], "squeeze": (1, 0), "indent": " " * (seed % 2)}
    table.print_table(["A", "LONGER TITLE", "C"], rows, **layout)
    plain = capsys.readouterr().out
    styled = [[(text, "dim") for text in row] for row in rows]
    table.print_table(["A", "LONGER TITLE", "C"], styled, **layout)
    assert plain == capsys.readouterr().out
    assert plain.count("\n") == len(rows) + 1
