import os

import torch
from torch import distributed

distributed.init_process_group("gloo")
total = torch.tensor([distributed.get_rank() + 1])
distributed.all_reduce(total)
gpus = os.environ["CUDA_VISIBLE_DEVICES"]
os.write(1, f"rank {distributed.get_rank()} on {os.uname().nodename} [{gpus}] sum {total.item()}\n".encode())
distributed.destroy_process_group()
