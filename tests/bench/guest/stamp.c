/* stamp FILE NAME: appends the name, the time, and the tick if the scheduler gave one. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (argc != 3)
        return 2;
    const char *tick = getenv("NGN_SCHEDULED_FOR");
    int file = open(argv[1], O_WRONLY | O_APPEND);
    return dprintf(file, "%s %ld%09ld %s\n", argv[2], now.tv_sec, now.tv_nsec, tick ? tick : "") < 0;
}
