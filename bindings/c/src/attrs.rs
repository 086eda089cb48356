//! A step's attributes.

use std::ffi::{c_char, c_int};

use millpond::{Json, Result, Step};
use millpond_model::{error, names};

use crate::{
    args::{self, Out, Text, given},
    status::guard,
    write::WriterHandle,
};

fn set(writer: Option<&WriterHandle>, name: Text, value: impl FnOnce() -> Result<Json>) -> c_int {
    guard(|| given(writer, "writer")?.writer.set_attr(name.get("name")?, value()?))
}

/// `convert` gives `None` if the attribute is not `expected`.
fn get<T>(step: Option<&Step>, name: Text, expected: &str, convert: fn(&Json) -> Option<T>) -> Result<T> {
    let (step, name) = (given(step, "step")?, name.get("name")?);
    let number = step.number();
    let missing = || error!(NotFound, "step {number} has no attribute {name:?}").at_step(number);
    let json = step.attrs().get(name).ok_or_else(missing)?;
    convert(json).ok_or_else(|| {
        let text = names::shorten(json.as_str());
        error!(Invalid, "the attribute {name:?} is {text}, which is not {expected}; use millpond_attr_json")
            .at_step(number)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_set_attr_i64(writer: Option<&WriterHandle>, name: Text, value: i64) -> c_int {
    set(writer, name, || Ok(value.into()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_set_attr_f64(writer: Option<&WriterHandle>, name: Text, value: f64) -> c_int {
    set(writer, name, || Ok(value.into()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_set_attr_text(writer: Option<&WriterHandle>, name: Text, value: Text) -> c_int {
    set(writer, name, || Ok(value.get("value")?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_set_attr_json(writer: Option<&WriterHandle>, name: Text, value: Text) -> c_int {
    set(writer, name, || Json::parse(value.get("value")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_attr_keys(
    step: Option<&Step>,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(names, count, || Ok(given(step, "step")?.attrs().keys().cloned().collect())))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_attr_i64(step: Option<&Step>, name: Text, value: Out<i64>) -> c_int {
    guard(|| {
        value.required("value")?.set(get(step, name, "a 64-bit integer", Json::as_i64)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_attr_f64(step: Option<&Step>, name: Text, value: Out<f64>) -> c_int {
    guard(|| {
        value.required("value")?.set(get(step, name, "a number", Json::as_f64)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_attr_text(step: Option<&Step>, name: Text, value: Out<*mut c_char>) -> c_int {
    guard(|| {
        let out = value.cleared("value")?;
        let text =
            get(step, name, "a C string", |json| json.as_string().filter(|text| !text.contains('\0')))?;
        out.set(args::allocate_text(&text)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_attr_json(step: Option<&Step>, name: Text, value: Out<*mut c_char>) -> c_int {
    guard(|| {
        let out = value.cleared("value")?;
        out.set(args::allocate_text(get(step, name, "JSON", |json| Some(json.clone()))?.as_str())?);
        Ok(())
    })
}
