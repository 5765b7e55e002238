import os

from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
assert rank == int(os.environ["RANK"])
total, gpus = MPI.COMM_WORLD.allreduce(rank + 1), os.environ["CUDA_VISIBLE_DEVICES"]
os.write(1, f"rank {rank} on {os.uname().nodename} [{gpus}] sum {total}\n".encode())
