"""The parts of an update that `GRPOTrainModule` puts together."""
