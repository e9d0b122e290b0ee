/* Exported so that a debugger finds them in a stripped binary. */
{ MPIR_*; };
