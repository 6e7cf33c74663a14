from keras_nanochat.cli.main import main

main()
