from torchkiln.progress import Step
from torchkiln.publish.login import Login
from torchkiln.publish.transfer import _follower


def test_the_total_covers_layers_that_still_wait_and_leaves_out_those_that_the_registry_has():
    shown, step = [], Step()
    step.advance = lambda *numbers: shown.append(numbers)
    follow = _follower(step, "push", "localhost", Login(), size=1000)
    for event in [
        *({"id": layer, "status": "Preparing", "progressDetail": {}} for layer in "abc"),
        {"id": "a", "status": "Pushing", "progressDetail": {"current": 10, "total": 100}},
        {"id": "b", "status": "Layer already exists", "progressDetail": {}},
        {"id": "c", "status": "Pushing", "progressDetail": {"current": 5, "total": 300}},
    ]:
        follow(event)
    assert shown == [(10, 1000), (15, 400)]
