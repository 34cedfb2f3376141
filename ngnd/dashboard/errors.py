"""How an error is shown: as a page, or beside the form that the script sent."""

from __future__ import annotations

from flask import jsonify, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from ngnd.api.database import DatabaseError
from ngnd.core.problem import InvalidError, RefusedError

EXPLAINED_ERRORS = (HTTPException, RefusedError, InvalidError, DatabaseError)


class FormFieldError(RefusedError):
    """A refusal that is about one field of a form."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def explain(error: Exception) -> ResponseReturnValue:
    if isinstance(error, HTTPException):
        code, title, text = error.code or 500, error.name, error.description
    elif isinstance(error, DatabaseError):
        code, title, text = 503, "The history cannot be read", str(error)
    else:
        title = "That was refused" if request.method == "POST" else "This page cannot be shown"
        code, text = 409, str(error)
    if is_form_from_script():
        return jsonify(error=text, field=error.field if isinstance(error, FormFieldError) else None)
    return render_template("error.html", title=title, text=text), code


def is_form_from_script() -> bool:
    """The script sends a form itself where a refusal should appear beside one of its fields."""
    return request.method == "POST" and request.accept_mimetypes.best == "application/json"
