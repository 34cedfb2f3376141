description: Says hello and succeeds
every: 3s
command: echo "hello from run $NGN_RUN_ID"
