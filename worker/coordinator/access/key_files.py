from functools import partial

from worker.coordinator.access.keys import follow_key_files
from worker.coordinator.settings import CoordinatorSettings

follow = partial(follow_key_files, load_settings=CoordinatorSettings.load)
