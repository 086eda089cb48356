//! Transactions over any streams, stores, services and servers.

use std::ffi::c_int;

use millpond::{Claim, Result, Step, Store, Transaction};
use millpond_model::units;

use crate::{
    args::{Out, Text, given},
    options,
    status::guard,
    store::StoreHandle,
    stream::StreamHandle,
    write::{WriterHandle, wait_arguments},
};

fn parse_claim(text: &Text) -> Result<Claim> {
    options::pairs(text)?.iter().try_fold(Claim::new(), |claim, (key, value)| {
        Ok(match key.as_str() {
            "name" => claim.name(value),
            "until" => claim.until_finish(options::until_finish(value)?),
            "timeout" => claim.timeout(units::parse_duration(value)?),
            _ => return Err(options::unknown(key, "claim", &["name", "until", "timeout"])),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_begin(
    store: Option<&StoreHandle>,
    label: Text,
    options: Text,
    transaction: Out<*mut Transaction>,
) -> c_int {
    guard(|| {
        let (out, store) = (transaction.cleared("transaction")?, &given(store, "store")?.store);
        let label = label.bytes().map(|_| label.get("label")).transpose()?;
        let partial = options::flag(&options, "partial", "a transaction")?;
        let begin = if partial { Store::transaction_partial } else { Store::transaction };
        out.set_handle(begin(store, label)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_write(
    transaction: Option<&Transaction>,
    stream: Option<&StreamHandle>,
    step: i64,
    writer: Out<*mut WriterHandle>,
) -> c_int {
    guard(|| {
        let (out, transaction) = (writer.cleared("writer")?, given(transaction, "transaction")?);
        let stream = given(stream, "stream")?;
        let writer = stream.write_by(step, |stream, number| transaction.write(stream, number))?;
        out.set_handle(WriterHandle::new(writer, &stream.protected));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_claim(
    transaction: Option<&Transaction>,
    stream: Option<&StreamHandle>,
    options: Text,
    step: Out<*mut Step>,
) -> c_int {
    guard(|| {
        let (out, transaction) = (step.cleared("step")?, given(transaction, "transaction")?);
        if let Some(step) = transaction.claim(&given(stream, "stream")?.stream, &parse_claim(&options)?)? {
            out.set_handle(step);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_remove(transaction: Option<&Transaction>, step: Option<&Step>) -> c_int {
    guard(|| given(transaction, "transaction")?.remove(given(step, "step")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_add_service(transaction: Option<&Transaction>, name: Text, address: Text) -> c_int {
    guard(|| given(transaction, "transaction")?.add_service(name.get("name")?, address.get("address")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_retire_service(transaction: Option<&Transaction>, name: Text, address: Text) -> c_int {
    guard(|| given(transaction, "transaction")?.retire_service(name.get("name")?, address.get("address")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_add_server(transaction: Option<&Transaction>, id: Text) -> c_int {
    guard(|| given(transaction, "transaction")?.add_server(id.get("id")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_retire_server(transaction: Option<&Transaction>, id: Text) -> c_int {
    guard(|| given(transaction, "transaction")?.retire_server(id.get("id")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_commit(transaction: Option<&Transaction>) -> c_int {
    guard(|| given(transaction, "transaction")?.commit())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_abort(transaction: Option<&Transaction>, reason: Text) -> c_int {
    guard(|| given(transaction, "transaction")?.abort(&reason.as_reason()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_wait(
    transaction: Option<&Transaction>,
    until: c_int,
    timeout: f64,
) -> c_int {
    guard(|| {
        let (until, timeout) = wait_arguments(until, timeout)?;
        given(transaction, "transaction")?.wait(until, timeout)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_done(transaction: Option<&Transaction>, done: Out<c_int>) -> c_int {
    guard(|| {
        done.required("done")?.set(given(transaction, "transaction")?.done().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_close(transaction: Option<Box<Transaction>>) -> c_int {
    guard(|| {
        drop(transaction);
        Ok(())
    })
}
