"""What a scripted chat server says, for tests of commands that ask a model for JSON."""

import json

import shellcamp
from tests.support.chat_server import call
from tests.support.evaluation import HOST, dotted


def says(**answer):
    """Return a reply that holds these fields as JSON."""
    return {"content": json.dumps(answer)}


def completion(content, finish="stop", usage=None, **message):
    """Return a whole response, for a test that sets the finish reason or the usage."""
    choice = {"message": {"role": "assistant", "content": content} | message, "finish_reason": finish}
    return 200, json.dumps({"choices": [choice], "usage": usage})


def runs(*commands):
    """Return an agent's replies, one for each command. The last one also submits."""
    return [*map(call, commands[:-1]), call(f"{commands[-1]}\nsubmit")]


def scripts(wrong=(), valid=()):
    """Return a model's proposal of wrong and valid solutions."""

    def titled(texts):
        return [{"title": f"`{text}`", "script": text} for text in texts]

    return says(wrong=titled(wrong), valid=titled(valid))


def opinion(result):
    """Return a model's opinion on whether a script meets the instruction."""
    return says(explanation=f"It {result} the instruction.", result=result)


def judged(verdict):
    """Return a model's verdict on a rollout."""
    return says(explanation="See its last command.", verdict=verdict)


MALFORMED = {"content": '{"summary": "a", "wrong": [{"title": "b" "script"'}
TRUNCATED = completion('{"wrong": [], "title": "It would have go', "length")
REFUSED = completion(None, refusal="I will not help with that.")
DECLINED = {"content": "Sorry, I cannot do that."}
FILTERED = 400, json.dumps({"error": {"code": "content_filter", "message": "The prompt was refused."}})
UNEXPECTED = 418, "the script has no more replies"


def script(server, *replies):
    """Give the server these replies, and forget its requests. A request beyond them is an error."""
    server.script[:] = [*replies, UNEXPECTED]
    server.requests.clear()


def all_heard(server):
    """Tell whether the server has given every reply of its script."""
    return server.script == [UNEXPECTED]


def asked(server, index):
    """Return the text of all messages in one of the server's requests."""
    return "\n".join(each["content"] for each in server.requests[index]["messages"])


def recipe_for(server, **settings):
    """Return a recipe whose model is the scripted server."""
    given = {"model.name": "scripted", "model.base_url": server.url, "model.retries": 0}
    return shellcamp.load_recipe(None, HOST | given | dotted(settings))


def flags_for(server):
    """Return the options that have a command ask the scripted server, one request at a time."""
    return ["--model", "scripted", "--base-url", server.url, "--image", "*=host", "--repeats", 1, "-n", 1]
