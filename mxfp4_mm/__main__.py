from mxfp4_mm.cli.app import main

main()
