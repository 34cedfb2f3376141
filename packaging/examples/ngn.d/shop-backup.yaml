# Dumps a database and uploads it, as one run: see ngn-steps(7). Copy to /etc/ngn.d/.
# postgres must be able to write in /srv/nas, and ngn in the repository.
schedule: "30 2 * * *"
timezone: local
exclusive: shop-db
requires: [postgresql@15-main.service, /srv/nas]
env: {RESTIC_REPOSITORY: /srv/nas/repo}
secrets: {RESTIC_PASSWORD: /etc/restic-password}
params:
  DB: {default: shop, pattern: "[a-z_]+"}
steps:
  - name: dump
    user: postgres
    command: f=/srv/nas/$DB-$NGN_DATE.dump; pg_dump -Fc -f "$f" "$DB"; echo "$f"
    output: FILE
  - name: upload
    command: restic backup "$FILE"
    timeout: 1h
finally: restic unlock
retry: {attempts: 3, resume: true}
