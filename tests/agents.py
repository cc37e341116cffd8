"""One conversation through each official SDK's route, with history kept as that SDK's users keep it."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import anthropic
import openai
import pydantic
from rig import ROOT

XML_TEMPLATE = ROOT / "tests/fixtures/chat/xml_calls.jinja"


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list[tuple[str, Any]]
    finish: str  # As chat completions name it.
    n_prompt: int
    n_output: int
    n_cached: int = field(compare=False)


def xml_call(name: str, **arguments: Any) -> str:
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@functools.cache
def clients(url: str) -> tuple[Any, Any]:
    """They keep no connection open, so they need no closing."""
    options: Any = {"api_key": "unused", "max_retries": 0, "default_headers": {"connection": "close"}}
    return openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)


class Agent:
    """Tools are {"name", "description", "parameters"}, and perhaps "strict". Options go into the body as they are."""

    def __init__(self, url: str, system: str, question: str, tools: list[Any], thinks: bool = True) -> None:
        self.openai, self.anthropic = clients(url)
        self.system, self.tools, self.thinks = system, tools, thinks
        self.history: list[Any] = [{"role": "user", "content": question}]
        self.open_calls: list[str] = []

    def ask(self, stream: bool, tool: str | None = None, keep: bool = True, **options: Any) -> Turn:
        """Gets the next turn, and with keep adds it to the history. With tool, that one must be called."""
        turn, said, ids = self.send(stream, tool, options)
        assert len({*ids}) == len(turn.calls)
        if keep:
            self.history += said
            self.open_calls = ids
        return turn

    def answer(self, *results: str) -> None:
        """Gives the calls their results, last first, as parallel tools may finish."""
        self.add_results([*zip(self.open_calls, results, strict=True)][::-1])

    def send(self, stream: bool, tool: str | None, options: Any) -> tuple[Turn, list[Any], list[str]]:
        raise NotImplementedError

    def add_results(self, results: list[tuple[str, str]]) -> None:
        raise NotImplementedError


class ChatAgent(Agent):
    def send(self, stream: bool, tool: str | None, options: Any) -> tuple[Turn, list[Any], list[str]]:
        request: Any = {
            "model": "",
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": {"type": "function", "function": {"name": tool}} if tool else "auto",
            "extra_body": {"enable_thinking": self.thinks, **options},
        }
        if stream:
            with self.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**request)
        choice, usage = reply.choices[0], reply.usage
        calls = choice.message.tool_calls or []
        turn = Turn(
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )
        return turn, [choice.message.to_dict()], [call.id for call in calls]

    def add_results(self, results: list[tuple[str, str]]) -> None:
        self.history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results]


class ResponsesAgent(Agent):
    def send(self, stream: bool, tool: str | None, options: Any) -> tuple[Turn, list[Any], list[str]]:
        request: Any = {
            "model": "",
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", **tool} for tool in self.tools],
            "tool_choice": {"type": "function", "name": tool} if tool else "auto",
            "extra_body": {"enable_thinking": self.thinks, **options},
        }
        if stream:
            with self.openai.responses.stream(**request) as events:
                deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
                reply = events.get_final_response()
            assert deltas == "".join(getattr(item, "arguments", None) or item.content[0].text for item in reply.output)
        else:
            reply = self.openai.responses.create(**request)
            type(reply).model_validate(reply.to_dict())
        calls = [item for item in reply.output if item.type == "function_call"]
        turn = Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )
        return turn, reply.output, [call.call_id for call in calls]

    def add_results(self, results: list[tuple[str, str]]) -> None:
        self.history += [{"type": "function_call_output", "call_id": call, "output": text} for call, text in results]


class MessagesAgent(Agent):
    def send(self, stream: bool, tool: str | None, options: Any) -> tuple[Turn, list[Any], list[str]]:
        request: Any = {
            "model": "",
            "max_tokens": 4000,
            "system": self.system,
            "messages": self.history,
            "tools": [{{"parameters": "input_schema"}.get(k, k): v for k, v in tool.items()} for tool in self.tools],
            "tool_choice": {"type": "tool", "name": tool} if tool else {"type": "auto"},
            "thinking": {"type": "adaptive" if self.thinks else "disabled"},
            "extra_body": options,
        }
        if stream:
            with self.anthropic.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = self.anthropic.messages.create(**request)
            type(reply).model_validate(reply.to_dict())
        calls = [block for block in reply.content if block.type == "tool_use"]
        turn = Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking" and block.signature),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[reply.stop_reason],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            reply.usage.cache_read_input_tokens,
        )
        return turn, [{"role": "assistant", "content": reply.content}], [call.id for call in calls]

    def add_results(self, results: list[tuple[str, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results]
        self.history.append({"role": "user", "content": blocks})


AGENTS = ChatAgent, ResponsesAgent, MessagesAgent


class Place(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(pattern="^[A-Z][a-z]{2,11}$")
    size: Literal["small", "large"]
    rank: int | None = pydantic.Field(ge=1, le=9)


def check_tool_loop(kind: type[Agent], url: str, thinks: bool, **options: Any) -> list[Turn]:
    """For a real model, which is made to call each tool in turn. Any model can, since the tools are strict."""
    schema = Place.model_json_schema()
    tools = [
        {"name": name, "description": "Looks a place up.", "parameters": schema, "strict": True}
        for name in ("find", "map")
    ]
    agent = kind(url, "You plan trips.", "Find the capital of France, and map it.", tools, thinks)
    turns: list[Turn] = []
    for name in "find", "map", "find":
        turn = agent.ask(True, name, max_tokens=300, **options)
        [(called, arguments)] = turn.calls
        assert (called, turn.finish) == (name, "tool_calls")
        assert not turns or turn.n_cached >= 0.95 * turns[-1].n_prompt
        agent.answer(f"{Place.model_validate(arguments, strict=True).city} is here.")
        turns.append(turn)
    return turns


def parse_with_each_sdk(url: str, question: str, form: type[pydantic.BaseModel], **options: Any) -> list[Any]:
    gpt, claude = clients(url)
    request: Any = {"model": "", "extra_body": {"max_tokens": 100, **options}}
    messages = [{"role": "user", "content": question}]
    return [
        gpt.chat.completions.parse(**request, messages=messages, response_format=form).choices[0].message.parsed,
        gpt.responses.parse(**request, input=messages, text_format=form).output_parsed,
        claude.messages.parse(**request, messages=messages, max_tokens=100, output_format=form).parsed_output,
    ]
