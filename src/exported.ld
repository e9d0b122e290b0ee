{
  /* A parallel debugger finds these by name, also in a stripped binary. */
  MPIR_*;
  /* libpmix must find ours: see proxy/src/pmix/foreign/doorman.rs. */
  accept;
};
