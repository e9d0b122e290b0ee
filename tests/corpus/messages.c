/* Deadlocks, messages that go astray or arrive as another type, and races between them. */
#include <pthread.h>

#include "case.h"

static void put(int to, int tag) { MPI_Send(out, 1, MPI_INT, to, tag, WORLD); }

static void get(int from, int tag) { MPI_Recv(in, 1, MPI_INT, from, tag, WORLD, IGNORE); }

CASE(both_receive_first, deadlock) {
    if (rank % 2 && !bad) put(rank ^ 1, 0);
    get(rank ^ 1, 0);
    if (rank % 2 == 0 || bad) put(rank ^ 1, 0);
}

CASE(ring_of_large_sends, deadlock) {
    if (rank == 0 && !bad) MPI_Recv(in, LARGE, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Send(out, LARGE, MPI_INT, right, 0, WORLD);
    if (rank != 0 || bad) MPI_Recv(in, LARGE, MPI_INT, left, 0, WORLD, IGNORE);
}

CASE(synchronous_sends_meet, deadlock) {
    if (rank == 1 && !bad) get(0, 0);
    if (rank < 2) MPI_Ssend(out, 1, MPI_INT, rank ^ 1, 0, WORLD);
    if (rank == 0 || BAD_ON(1)) get(rank ^ 1, 0);
}

CASE(tags_differ, deadlock) {
    if (rank == 0) put(1, 7);
    if (rank == 1) get(0, bad ? 8 : 7);
}

CASE(wrong_source, deadlock) {
    if (rank == 0) put(1, 0);
    if (rank == 1) get(bad ? 2 : 0, 0);
}

CASE(communicators_differ, deadlock) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    if (rank == 0) MPI_Send(out, 1, MPI_INT, 1, 0, bad ? copy : WORLD);
    if (rank == 1) get(0, 0);
    MPI_Comm_free(&copy);
}

CASE(master_expects_one_more, deadlock) {
    if (rank != 0) put(0, rank);
    for (int worker = !bad; rank == 0 && worker < RANKS; worker++) get(MPI_ANY_SOURCE, MPI_ANY_TAG);
}

CASE(probe_for_nothing, deadlock) {
    if (rank == 2 && !bad) put(3, 1);
    if (rank == 3) MPI_Probe(2, 1, WORLD, IGNORE), get(2, 1);
}

CASE(wait_before_send, deadlock) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, left, 0, WORLD, &request);
    if (bad) MPI_Wait(&request, IGNORE);
    put(right, 0);
    MPI_Wait(&request, IGNORE);
}

CASE(waitall_lacks_one_message, deadlock) {
    MPI_Request requests[2];
    MPI_Irecv(in, 1, MPI_INT, left, 0, WORLD, &requests[0]);
    MPI_Irecv(in + 1, 1, MPI_INT, right, 1, WORLD, &requests[1]);
    put(right, 0);
    if (!BAD_ON(2)) put(left, 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(waitany_once_too_often, deadlock) {
    MPI_Request requests[2];
    if (rank == 1 || (rank == 2 && !bad)) put(0, 0);
    for (int i = 0; rank == 0 && i < 2; i++) MPI_Irecv(in + i, 1, MPI_INT, 1 + i, 0, WORLD, &requests[i]);
    for (int i = 0, index; rank == 0 && i < 2; i++) MPI_Waitany(2, requests, &index, IGNORE);
}

CASE(sendrecv_in_one_direction, deadlock) {
    MPI_Sendrecv(out, 1, MPI_INT, right, 0, in, 1, MPI_INT, bad ? right : left, 0, WORLD, IGNORE);
}

CASE(receive_before_barrier, deadlock) {
    if (BAD_ON(0)) get(1, 0);
    MPI_Barrier(WORLD);
    if (rank == 1) put(0, 0);
    if (rank == 0 && !bad) get(1, 0);
}

CASE(persistent_send_not_started, deadlock) {
    MPI_Request request;
    MPI_Send_init(out, 1, MPI_INT, right, 0, WORLD, &request);
    if (!BAD_ON(1)) MPI_Start(&request);
    get(left, 0);
    MPI_Wait(&request, IGNORE);
    MPI_Request_free(&request);
}

CASE(wrong_peer_on_intercommunicator, deadlock) {
    MPI_Comm inter = bridge();
    if (rank == 0) MPI_Send(out, 1, MPI_INT, 1, 0, inter);
    if (rank == 3) MPI_Recv(in, 1, MPI_INT, bad, 0, inter, IGNORE);
    MPI_Comm_free(&inter);
}

static void *receive_tag(void *tag) {
    int value;
    MPI_Recv(&value, 1, MPI_INT, left, *(int *)tag, WORLD, IGNORE);
    return NULL;
}

CASE(thread_waits_for_other_tag, deadlock) {
    pthread_t thread;
    int tag = bad;
    pthread_create(&thread, NULL, receive_tag, &tag);
    put(right, 0);
    pthread_join(thread, NULL);
}

CASE(polls_for_ever, deadlock) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, left, bad, WORLD, &request);
    put(right, 0);
    for (int done = 0; !done; usleep(1000)) MPI_Test(&request, &done, IGNORE);
}

CASE(both_send_first, buffering) {
    if (rank % 2 && !bad) get(rank ^ 1, 0);
    put(rank ^ 1, 0);
    if (rank % 2 == 0 || bad) get(rank ^ 1, 0);
}

CASE(ring_of_small_sends, buffering) {
    if (rank == 0 && !bad) get(left, 0);
    put(right, 0);
    if (rank != 0 || bad) get(left, 0);
}

CASE(received_in_reverse, buffering) {
    if (rank == 0) put(1, 1), put(1, 2);
    if (rank == 1) get(0, bad ? 2 : 1), get(0, bad ? 1 : 2);
}

CASE(send_across_barrier, buffering) {
    if (rank == 0) put(1, 0);
    if (rank == 1 && !bad) get(0, 0);
    MPI_Barrier(WORLD);
    if (BAD_ON(1)) get(0, 0);
}

CASE(isend_waited_for_at_once, buffering) {
    MPI_Request request;
    MPI_Isend(out, 1, MPI_INT, right, 0, WORLD, &request);
    if (bad) MPI_Wait(&request, IGNORE);
    get(left, 0);
    MPI_Wait(&request, IGNORE);
}

CASE(send_to_self, buffering) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (!bad) MPI_Irecv(in, 1, MPI_INT, rank, 0, WORLD, &request);
    put(rank, 0);
    if (bad) get(rank, 0);
    MPI_Wait(&request, IGNORE);
}

CASE(never_received, unreceived) {
    if (rank == 0) put(1, 3);
    if (rank == 1 && !bad) get(0, 3);
}

CASE(last_of_many_left_over, unreceived) {
    for (int i = 0; rank == 2 && i < 20; i++) put(3, 0);
    for (int i = bad; rank == 3 && i < 20; i++) get(MPI_ANY_SOURCE, MPI_ANY_TAG);
}

CASE(probed_but_not_received, unreceived) {
    if (rank == 0) put(1, 0);
    if (rank == 1) MPI_Probe(0, 0, WORLD, IGNORE);
    if (rank == 1 && !bad) get(0, 0);
}

CASE(left_on_freed_communicator, unreceived) {
    MPI_Comm comm = half();
    if (rank < 2) MPI_Send(out, 1, MPI_INT, 1, 0, comm);
    if (rank >= 2 && !BAD_ON(3)) MPI_Recv(in, 1, MPI_INT, 0, 0, comm, IGNORE);
    MPI_Comm_free(&comm);
}

static void transfer(int sent_count, MPI_Datatype sent, int got_count, MPI_Datatype got) {
    if (rank == 0) MPI_Send(out, sent_count, sent, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(in, got_count, got, 0, 0, WORLD, IGNORE);
}

CASE(int_received_as_float, types) { transfer(4, MPI_INT, 4, bad ? MPI_FLOAT : MPI_INT); }

CASE(float_received_as_double, types) { transfer(4, MPI_FLOAT, 10, bad ? MPI_DOUBLE : MPI_FLOAT); }

CASE(int_received_as_char, types) { transfer(2, MPI_INT, 8, bad ? MPI_CHAR : MPI_INT); }

CASE(message_too_long, types) { transfer(8, MPI_INT, bad ? 4 : 16, MPI_INT); }

CASE(struct_received_as_ints, types) {
    MPI_Datatype pair = pair_of(MPI_INT, bad ? MPI_FLOAT : MPI_INT);
    transfer(3, pair, 6, MPI_INT);
    MPI_Type_free(&pair);
}

CASE(short_message_into_other_struct, types) {
    MPI_Datatype pair = pair_of(MPI_INT, MPI_DOUBLE);
    transfer(1, bad ? MPI_FLOAT : MPI_INT, 2, pair);
    MPI_Type_free(&pair);
}

CASE(wildcard_takes_other_type, types) {
    if (rank != 0) MPI_Send(out, 1, BAD_ON(2) ? MPI_FLOAT : MPI_INT, 0, rank, WORLD);
    for (int worker = 1; rank == 0 && worker < RANKS; worker++) get(MPI_ANY_SOURCE, MPI_ANY_TAG);
}

CASE(nonblocking_types_differ, types) {
    MPI_Request requests[2];
    MPI_Irecv(in, 2, BAD_ON(3) ? MPI_LONG : MPI_DOUBLE, left, 0, WORLD, &requests[0]);
    MPI_Isend(out, 2, MPI_DOUBLE, right, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(two_messages_in_each_others_types, types) {
    if (rank == 0) MPI_Send(out, 1, MPI_INT, 1, 0, WORLD), MPI_Send(out, 1, MPI_FLOAT, 1, 0, WORLD);
    for (int i = 0; rank == 1 && i < 2; i++) MPI_Recv(in, 1, i == bad ? MPI_INT : MPI_FLOAT, 0, 0, WORLD, IGNORE);
}

CASE(matched_probe_of_other_type, types) {
    MPI_Message message;
    if (rank == 0) put(1, 0);
    if (rank == 1) MPI_Mprobe(0, 0, WORLD, &message, IGNORE);
    if (rank == 1) MPI_Mrecv(in, 1, bad ? MPI_FLOAT : MPI_INT, &message, IGNORE);
}

/* In the first of these the race goes wrong, and in the others it happens to go well. */
static void race(int bad, int late) {
    if (rank == late) usleep(200000);
    if (rank == 1 || rank == 2) put(0, 0);
    if (rank == 0) get(bad ? MPI_ANY_SOURCE : 1, 0), get(2, 0);
}

CASE(wildcard_takes_the_needed_message, race) { race(bad, 1); }

CASE(wildcard_might_take_the_needed_message, race) { race(bad, 2); }

CASE(ready_send_might_come_first, race) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 1) MPI_Irecv(in, 1, MPI_INT, 0, 0, WORLD, &request);
    if (bad) usleep(rank ? 0 : 100000);
    else MPI_Barrier(WORLD);
    if (rank == 0) MPI_Rsend(out, 1, MPI_INT, 1, 0, WORLD);
    MPI_Wait(&request, IGNORE);
}
