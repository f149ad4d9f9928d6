//! The libraries' errors as the exceptions of `zklb.errors`.

use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

import_exception!(queue, Empty);
import_exception!(zklb.errors, CallError);
import_exception!(zklb.errors, CallTimeout);
import_exception!(zklb.errors, ConnectError);
import_exception!(zklb.errors, Denied);
import_exception!(zklb.errors, Error);
import_exception!(zklb.errors, ForkError);
import_exception!(zklb.errors, HandlerError);
import_exception!(zklb.errors, LockError);
import_exception!(zklb.errors, LockLost);
import_exception!(zklb.errors, LockTimeout);

pub(crate) fn invalid(cause: impl Display) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

pub(crate) fn of_lock(error: zklb_lock::Error) -> PyErr {
    use zklb_lock::Error::{Invalid, Lost, Parse, Unconfirmed};
    match error {
        Parse(_) | Invalid(_) => invalid(error),
        Lost | Unconfirmed => LockLost::new_err((error.to_string(), error == Unconfirmed)),
        _ => LockError::new_err(error.to_string()),
    }
}

pub(crate) fn of_connect(error: zklb_client::ConnectError) -> PyErr {
    match error {
        zklb_client::ConnectError::Denied(_) => Denied::new_err(error.to_string()),
        _ => ConnectError::new_err(error.to_string()),
    }
}

pub(crate) fn of_call(error: zklb_client::CallError) -> PyErr {
    use zklb_client::CallError as Cause;
    let arguments = (error.to_string(), error.may_have_run());
    match error {
        Cause::Failed(text) | Cause::BadRequest(text) => HandlerError::new_err((text, arguments.1)),
        Cause::TimedOut | Cause::Expired => CallTimeout::new_err(arguments),
        Cause::Denied(_) => Denied::new_err(arguments),
        _ => CallError::new_err(arguments),
    }
}
