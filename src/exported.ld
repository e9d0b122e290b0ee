{
  /* A parallel debugger finds these by name, also in a stripped binary. */
  MPIR_*;
  /* libpmix must find ours: see accept_filter.rs and epoll_limit.rs in proxy/src/wireup/pmix/foreign. */
  accept;
  accept4;
  epoll_wait;
  epoll_pwait2;
};
