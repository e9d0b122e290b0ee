/* One-sided calls outside their epochs, and those that race. */
#include "case.h"

static MPI_Win window;
static int *exposed;

static void open_window(void) { MPI_Win_allocate(16 * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &exposed, &window); }

static void put_at(int target, int place) { MPI_Put(out, 1, MPI_INT, target, place, 1, MPI_INT, window); }

CASE(put_before_first_fence, epoch) {
    open_window();
    if (!bad) MPI_Win_fence(0, window);
    put_at(right, 0);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(get_after_last_fence, epoch) {
    open_window();
    MPI_Win_fence(0, window);
    if (!bad) MPI_Get(in, 1, MPI_INT, right, 0, 1, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (bad) MPI_Get(in, 1, MPI_INT, right, 0, 1, MPI_INT, window);
    MPI_Win_free(&window);
}

CASE(no_closing_fence, epoch) {
    open_window();
    MPI_Win_fence(0, window);
    put_at(right, 0);
    if (!bad) MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(one_skips_fence, epoch) {
    open_window();
    MPI_Win_fence(0, window);
    if (!BAD_ON(1)) MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(put_to_target_that_is_not_locked, epoch) {
    open_window();
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, window);
    put_at(bad ? left : right, 0);
    MPI_Win_unlock(right, window);
    MPI_Win_free(&window);
}

CASE(accumulate_after_unlock, epoch) {
    open_window();
    MPI_Win_lock_all(0, window);
    if (bad) MPI_Win_unlock_all(window);
    MPI_Accumulate(out, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
    if (!bad) MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

CASE(lock_never_released, epoch) {
    open_window();
    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
    put_at(right, 0);
    if (!bad) MPI_Win_unlock(right, window);
    MPI_Win_free(&window);
}

CASE(put_outside_started_group, epoch) {
    MPI_Group everyone, origin, target;
    open_window();
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_incl(everyone, 1, &left, &origin);
    MPI_Group_incl(everyone, 1, &right, &target);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    put_at(bad ? left : right, 0);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    MPI_Group_free(&everyone), MPI_Group_free(&origin), MPI_Group_free(&target);
    MPI_Win_free(&window);
}

CASE(two_puts_to_one_place, conflict) {
    open_window();
    MPI_Win_fence(0, window);
    put_at(0, bad ? 0 : rank);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(put_meets_local_store, conflict) {
    open_window();
    MPI_Win_fence(0, window);
    put_at(right, 0);
    exposed[bad ? 0 : 1] = rank;
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(origin_changed_before_fence, conflict) {
    open_window();
    MPI_Win_fence(0, window);
    put_at(right, 0);
    out[bad ? 0 : 1]++;
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

CASE(put_beyond_window, invalid) {
    open_window();
    MPI_Win_fence(0, window);
    put_at(right, bad ? 16 : 15);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}
