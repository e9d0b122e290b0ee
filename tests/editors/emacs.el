;;; emacs.el --- One session with dape, for tests/editors/run  -*- lexical-binding: t -*-

(require 'dape)

(defun await (what condition)
  "Let Emacs work until CONDITION holds.  WHAT names it in the error."
  (with-timeout (90 (error "No %s; the debug console has:\n%s" what (shown "*dape-repl*")))
    (while (not (funcall condition))
      (accept-process-output nil 0.05))))

(defun shown (buffer)
  "The text in BUFFER."
  (with-current-buffer (get-buffer-create buffer) (buffer-substring-no-properties (point-min) (point-max))))

(defun await-text (buffer text)
  "Wait until BUFFER has TEXT."
  (await text (lambda () (string-search text (shown buffer)))))

(defun await-line (line)
  "Wait until all four ranks have stopped, with the arrow on LINE."
  (await (format "stop on line %d" line)
         (lambda ()
           (when-let* ((connection (dape--live-connection 'stopped t)))
             (and (= (length (dape--stopped-threads connection)) 4)
                  (eql (plist-get (dape--current-stack-frame connection) :line) line))))))

(defun type-in-console (text)
  "Send TEXT from the debug console."
  (with-current-buffer "*dape-repl*"
    (goto-char (point-max))
    (insert text)
    (comint-send-input)))

(find-file "heat.c")
(search-forward "exchange(&rod)")
(dape-breakpoint-toggle)
(let ((line (line-number-at-pos)))
  (dape (dape--config-eval 'rankrun nil))
  (await-line line)
  (let ((last (car (last (dape--threads (dape--live-connection 'stopped))))))
    (cl-assert (equal (plist-get last :name) (concat "rank 3 on " (cadr (split-string (getenv "CLUSTER_HOSTS") ","))))))
  (await-text "*dape-repl*" "[0] starting with 64 degrees")
  (call-interactively #'dape-next)
  (await-line (1+ line))
  (type-in-console "print rod.heat[0]")
  (await-text "*dape-repl*" "[0,2-3] 0\n[1]     64")
  (call-interactively #'dape-restart)
  (await-line line))
(dape-breakpoint-remove-all)
(call-interactively #'dape-continue)
(await-text "*dape-repl*" "[0] step 4: the rod holds")
(await "end" (lambda () (not (dape--live-connections))))
