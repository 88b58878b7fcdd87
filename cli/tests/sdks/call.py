"""Calls a model through the proxy with its maker's SDK, and prints what each call gave as a line of JSON.

Usage: call.py openai|anthropic BASE_URL RETRIES CALL...
Each CALL is "whole:TOKENS" or "stream:TOKENS", where TOKENS is the most output to ask for.
"""

import json
import sys

import anthropic
import openai

MESSAGES = [{"role": "user", "content": "Hi"}]


def call_openai(url: str, retries: int, is_streamed: bool, tokens: int) -> str:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=retries)
    answer = client.chat.completions.create(
        model="gpt-4o", messages=MESSAGES, max_tokens=tokens, stream=is_streamed
    )
    if not is_streamed:
        return answer.choices[0].message.content
    # Much code in use reads the first choice like this, and fails on a chunk that has only usage.
    return "".join(chunk.choices[0].delta.content or "" for chunk in answer)


def call_anthropic(url: str, retries: int, is_streamed: bool, tokens: int) -> str:
    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=retries)
    request = {"model": "claude", "messages": MESSAGES, "max_tokens": tokens}
    if not is_streamed:
        return client.messages.create(**request).content[0].text
    with client.messages.stream(**request) as stream:
        return "".join(stream.text_stream)


def main() -> None:
    maker, url, retries, *calls = sys.argv[1:]
    call = {"openai": call_openai, "anthropic": call_anthropic}[maker]
    for each in calls:
        kind, tokens = each.split(":")
        try:
            text = call(url, int(retries), kind == "stream", int(tokens))
            print(json.dumps({"words": len(text.split())}))
        except openai.APIStatusError as error:
            print(json.dumps({"error": type(error).__name__, "kind": error.code}))
        except anthropic.APIStatusError as error:
            kind = error.body["error"]["type"]
            print(json.dumps({"error": type(error).__name__, "kind": kind}))


main()
