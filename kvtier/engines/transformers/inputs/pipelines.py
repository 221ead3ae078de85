"""Makes the pipelines that take media pass `session_id` on to the model.

They give every keyword that they don't know to the chat template, which ignores it, and they offer
a model no way to ask for one. So two of their methods are wrapped. Other models see no change.
"""

import functools
from typing import Any

import transformers


@functools.cache
def pass_session_ids_to(model_class: type) -> None:
    for pipeline_class in (transformers.ImageTextToTextPipeline, transformers.AnyToAnyPipeline):
        _wrap(pipeline_class, model_class)


def _wrap(pipeline_class: Any, model_class: type) -> None:
    sanitize, forward = pipeline_class._sanitize_parameters, pipeline_class._forward

    @functools.wraps(sanitize)
    def sanitize_with_id(pipe: Any, **options: Any) -> Any:
        if not isinstance(pipe.model, model_class):
            return sanitize(pipe, **options)
        # Kept apart, since a call's `generate_kwargs` replace all of the pipeline's own.
        given = (options.get("generate_kwargs") or {}) | options
        session = {"session_id": given["session_id"]} if "session_id" in given else {}
        options.pop("session_id", None)
        for_preprocess, for_forward, for_postprocess = sanitize(pipe, **options)
        return for_preprocess, for_forward | session, for_postprocess

    @functools.wraps(forward)
    def forward_with_id(pipe: Any, model_inputs: Any, **options: Any) -> Any:
        if "session_id" in options:
            session = {"session_id": options.pop("session_id")}
            options["generate_kwargs"] = options.get("generate_kwargs", {}) | session
        return forward(pipe, model_inputs, **options)

    pipeline_class._sanitize_parameters = sanitize_with_id
    pipeline_class._forward = forward_with_id
