"""A gateway that is asked to stage a call where NeMo Gym is not installed. The tests with Gym are in `gym`."""


def test_the_error_says_what_to_install(serve):
    admission = {"rollout_id": "r", "model_call_id": "c", "mode": "text"}
    body = {"messages": [{"role": "user", "content": "hi"}], "ng_capture": admission}
    response = serve("--model", "synthetic").post("/v1/chat/completions", body)
    assert response.status_code == 501 and "the extra `gym`" in response.json()["error"]["message"]
