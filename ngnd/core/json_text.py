"""JSON without spaces, as it is stored. `json.dumps` with options makes an encoder at each call."""

import json

# For ngnd's own values, which hold no cycle.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# For users' values. It raises ValueError for a cycle, NaN or an infinity.
strict_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
