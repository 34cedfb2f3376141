import time

timing = "*/5 * * * * *"
ngn = {"description": "Grows past its memory limit and is killed", "limits": {"memory": "50M"}}


def task(ctx):
    hoard = []
    while len(hoard) < 20:
        hoard.append(b"x" * 10_000_000)
        ctx.log.info(f"holding {len(hoard) * 10} MB")
        time.sleep(0.1)
