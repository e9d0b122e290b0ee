/* neighbours.c for Slurm's libpmi2: ranks that see each other's node attributes share a node. */
#include <assert.h>
#include <slurm/pmi2.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    int spawned, size, rank, appnum, found, length;
    char key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN], line[512];
    assert(PMI2_Init(&spawned, &size, &rank, &appnum) == PMI2_SUCCESS && !spawned);
    assert(PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &found) == PMI2_SUCCESS && found);
    sprintf(key, "rank-%d", rank);
    assert(PMI2_Info_PutNodeAttr(key, "here") == PMI2_SUCCESS);
    assert(PMI2_KVS_Put(key, "a;b=c") == PMI2_SUCCESS);
    if (rank == 0) assert(PMI2_Nameserv_publish("ocean", NULL, "port") == PMI2_SUCCESS);
    assert(PMI2_KVS_Fence() == PMI2_SUCCESS);
    assert(PMI2_Nameserv_lookup("ocean", NULL, value, sizeof value) == PMI2_SUCCESS && !strcmp(value, "port"));

    int end = sprintf(line, "%d:", rank);
    for (int peer = 0; peer < size; peer++) {
        sprintf(key, "rank-%d", peer);
        assert(PMI2_KVS_Get(NULL, peer, key, value, sizeof value, &length) == PMI2_SUCCESS && !strcmp(value, "a;b=c"));
        assert(PMI2_Info_GetNodeAttr(key, value, sizeof value, &found, 0) == PMI2_SUCCESS);
        if (found) end += sprintf(line + end, " %d", peer);
    }
    puts(line);
    return PMI2_Finalize();
}
