from kernelmill.cli import main

main()
