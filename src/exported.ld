{
  /* A parallel debugger finds these by name, also in a stripped binary. */
  MPIR_*;
  /* libpmix must find ours: see doorman.rs and pacing.rs in proxy/src/pmix/foreign. */
  accept;
  epoll_wait;
};
