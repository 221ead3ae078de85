"""The routes on which an engine generates, and what the gateway must know of each."""

from kvtier.gateway.apis.anthropic import Messages
from kvtier.gateway.apis.base import ApiRequest
from kvtier.gateway.apis.openai import Chat, ChatBatch, Completion, Response
from kvtier.gateway.apis.vllm import CohereChat, Decision, Generate, Scoring

APIS: tuple[type[ApiRequest], ...] = (
    *(Chat, ChatBatch, Completion, Response, Messages),
    *(Generate, CohereChat, Scoring, Decision),
)
