import json
import os

import ray


@ray.remote(num_gpus=1)
class Holder:
    def gpu(self):
        return os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"]


ray.init(logging_level="ERROR")
resources = {name: amount for name, amount in ray.cluster_resources().items() if ":" not in name}
holders = [Holder.remote() for _ in range(int(resources["GPU"]))]
gpus = sorted(ray.get([holder.gpu.remote() for holder in holders]))
print("report", json.dumps({"resources": resources, "gpus": gpus}))
