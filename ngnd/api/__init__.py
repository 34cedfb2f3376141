"""What the command line and the dashboard call: requests to the scheduler, and queries.

Every command imports parts of this package, so they load dataclasses, asyncio and YAML only
where they need them.
"""
