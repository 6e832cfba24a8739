from tenure.actors.runtime.restart import BackOff, Exited, GiveUp, RestartPolicy, Start


def die(policy, incarnation, at_s):
    policy.on_spawn("a", incarnation)
    return policy.on_exit(Exited("a", incarnation, at_s))


def test_the_pause_doubles_and_old_deaths_are_forgotten():
    policy = RestartPolicy(["a"], "one_for_one", 3, 10.0, 0.5)
    assert [die(policy, n, n)[0] for n in (1, 2, 3)] == [BackOff(0), BackOff(0.5), BackOff(1)]
    assert die(policy, 4, 100) == [BackOff(0), Start("a")]
    assert [die(policy, n, 101)[-1] for n in (5, 6, 7)] == [Start("a"), Start("a"), GiveUp("a")]


def test_news_of_a_replaced_incarnation_changes_nothing():
    policy = RestartPolicy(["a"], "one_for_one", 0, 10.0, 0.5)
    policy.on_spawn("a", 2)
    assert policy.on_exit(Exited("a", 1, 0.0)) == []
    assert policy.starts() == []
