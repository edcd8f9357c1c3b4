"""Feeds npu-sim damaged files. Each must end in success or `npu_sim.Error`, soon and in little memory."""
