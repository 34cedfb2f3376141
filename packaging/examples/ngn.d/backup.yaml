# A nightly dump that cannot hang, eat the machine or fail in silence. Copy to /etc/ngn.d/.
schedule: "30 2 * * *"
timezone: Europe/Berlin
command: pg_dump shop | zstd > shop.tmp && mv shop.tmp shop.zst
cwd: /srv/backup
user: postgres
timeout: 20m
limits: {memory: 512M, cpu: 50%}
retry: 2
catch_up: last
