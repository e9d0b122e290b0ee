/* Asks for PMI_hwloc_xmlfile as MPICH does, and prints the path and the file's first line, or "none". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void) {
    int fd = atoi(getenv("PMI_FD"));
    FILE *replies = fdopen(fd, "r"), *file;
    char line[1024], word[256];
    dprintf(fd, "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (!fgets(line, sizeof line, replies)) return 1;
    dprintf(fd, "cmd=get_my_kvsname\n");
    if (!fgets(line, sizeof line, replies)) return 1;
    sscanf(strstr(line, "kvsname="), "kvsname=%255s", word);
    dprintf(fd, "cmd=get kvsname=%s key=PMI_hwloc_xmlfile\n", word);
    if (!fgets(line, sizeof line, replies)) return 1;
    if (strstr(line, "rc=0")) {
        sscanf(strstr(line, "value="), "value=%255s", word);
        if (!(file = fopen(word, "r")) || !fgets(line, sizeof line, file)) return 1;
        printf("%s %s", word, line);
    } else {
        puts("none");
    }
    dprintf(fd, "cmd=finalize\n");
    return !fgets(line, sizeof line, replies);
}
