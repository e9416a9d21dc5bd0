"""What every command needs from its process: environment, files, logs, exits and the network."""
