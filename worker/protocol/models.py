from worker.protocol.to_coordinator import ModelConfig as ModelConfig
