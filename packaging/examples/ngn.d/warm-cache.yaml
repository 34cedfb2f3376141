# An HTTP call. Any answer outside 2xx fails the run.
every: 5m
target: {type: api, url: "http://localhost:8000/cache/warm"}
timeout: 10s
