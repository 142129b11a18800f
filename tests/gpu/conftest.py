# One process has one CUDA driver, so `make test-emulator` runs this folder by name.
collect_ignore = ["stand_in"]
