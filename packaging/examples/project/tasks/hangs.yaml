description: Hangs, ignores TERM and leaves a child behind; all of it is killed
every: 5s
command: trap "" TERM; setsid sleep 600 & sleep 600
timeout: 1s
kill_after: 1s
