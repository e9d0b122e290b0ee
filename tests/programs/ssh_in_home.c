/* The `ssh` of a loopback test cluster. OpenSSH finds ~/.ssh through the password database, which only root can
 * replace, so this names the configuration under $HOME. It is not a script, since rankrun takes a script for a site's
 * wrapper and would never use its built-in client. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char config[4096];
    snprintf(config, sizeof config, "%s/.ssh/config", getenv("HOME"));
    char **args = calloc(argc + 3, sizeof *args);
    args[0] = "ssh", args[1] = "-F", args[2] = config;
    memcpy(args + 3, argv + 1, (argc - 1) * sizeof *args);
    execv(REAL_SSH, args);
    perror(REAL_SSH);
    return 255;
}
