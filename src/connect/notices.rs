//! Passes the server's notices to the log and the event hook.

use std::sync::Arc;

use log::Level;

use crate::connection::NoticeHandler;
use crate::driver::decode_error;
use crate::error::OneLine;
use crate::protocol::message::{ErrorResponse, field};
use crate::telemetry::{Event, Hook};

pub(super) fn build_notice_handler(hook: &Arc<Hook>) -> NoticeHandler {
    let hook = Arc::clone(hook);
    Box::new(move |notice| {
        log_notice(notice);
        if hook.is_set()
            && let Some(notice) = decode_error(notice).as_db_error()
        {
            hook.emit(|| Event::Notice { notice });
        }
    })
}

fn log_notice(notice: &ErrorResponse) {
    // With `client_min_messages = log`, these quote whole statements and their parameters.
    if notice.is_server_log() {
        return;
    }
    let level = if notice.severity() == "WARNING" { Level::Warn } else { Level::Info };
    log::log!(level, "{}: {}", notice.severity(), OneLine(notice.get(field::MESSAGE)));
}
