/* Built as a shared library, this stands for a libpmix that is too old to serve. */
const char *PMIx_Get_version(void) { return "2.2.5"; }
