from npu_sim.cli.app import main

main()
