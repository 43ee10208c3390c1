import pytest

from amp_guard import NumericsError


def failure(call, *args, **named):
    with pytest.raises(NumericsError) as info:
        call(*args, **named)
    return info.value.incident


def place(incident):
    return incident.stage, incident.step, incident.epoch, incident.batch_index
