"""SGLang's own server, with stand-ins for the pieces that need a GPU. Takes `sglang.launch_server`'s arguments.

Python runs this file again in each process that SGLang spawns, which puts the stand-ins there too.
"""

import runpy

import stand_ins

stand_ins.install()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
