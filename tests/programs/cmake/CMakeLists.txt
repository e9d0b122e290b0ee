# A project that finds mpiexec as most do, and runs a test through it.
cmake_minimum_required(VERSION 3.18)
project(hello C)

find_package(MPI REQUIRED COMPONENTS C)
add_executable(hello ../hello.c)
target_link_libraries(hello MPI::MPI_C)

enable_testing()
add_test(NAME hello COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 ${MPIEXEC_PREFLAGS} $<TARGET_FILE:hello>)
