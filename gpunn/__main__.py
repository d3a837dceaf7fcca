from gpunn.command import main

main()
