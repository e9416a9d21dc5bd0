from benchmarks.chaos.pacing import MAX_FAULTS_PER_REQUEST, Pacing


def test_faults_wait_for_a_request_that_has_had_its_share():
    pacing = Pacing()
    with pacing.request():
        for _ in range(MAX_FAULTS_PER_REQUEST):
            assert pacing.allows_a_fault()
            pacing.begin_fault()
            pacing.end_fault()
        assert not pacing.allows_a_fault()
    assert pacing.allows_a_fault()


def test_faults_that_still_last_count_against_a_new_request():
    pacing = Pacing()
    for _ in range(MAX_FAULTS_PER_REQUEST):
        pacing.begin_fault()
    with pacing.request():
        pacing.end_fault()
        assert not pacing.allows_a_fault()
    assert pacing.allows_a_fault()
