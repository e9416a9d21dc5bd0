from worker.coordinator.settings import CoordinatorSettings


def Answers(*_: object) -> CoordinatorSettings:
    return CoordinatorSettings.load()
