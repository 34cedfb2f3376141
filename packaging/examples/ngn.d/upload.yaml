# Runs each time that `backup` has succeeded. rsync exits with 24 when a file vanishes under it.
after: [backup]
command: [rsync, -a, /srv/backup/, "vault:shop/"]
user: postgres
success_codes: [0, 24]
timeout: 1h
