#!/bin/sh
#SBATCH --job-name=mpi
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10
#
#   sbatch job.sbatch ./program ARGS...
#
# rankrun takes the hosts and the number of ranks from the allocation. Its own time limit comes a minute before
# Slurm's, so that a job that hangs says where. While it runs: rankrun stacks slurm:JOBID
exec rankrun --timeout 540 "$@"
