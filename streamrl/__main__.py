from streamrl.cli.app import main

main()
